"""An attempt's folders, and the code and outputs that enter and leave them."""
