"""Who may hold a connection to the API, the file server or the gateway, and for how long."""
