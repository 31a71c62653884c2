"""One file for each surrogate: how it is measured, and how a text is edited to move it. Free of torch."""
