"""The handlers that come with jobflow."""
