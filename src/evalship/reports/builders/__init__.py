"""One module for each kind of Report. They choose its words and its cases; formats lay it out."""
