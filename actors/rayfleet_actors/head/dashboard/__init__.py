"""The web page's files. They hold no data: the page asks the API for it."""
