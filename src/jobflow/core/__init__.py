"""Values, protocols and pure rules. Nothing here touches a disk or a network."""
