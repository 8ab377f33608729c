"""The small state that engines and clients share in a store's notes: jobs' states, locks, positions and more.

`scopes` lists all of it. No other code knows how a note is written.
"""
