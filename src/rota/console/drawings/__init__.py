"""Works out where things go in a picture. The templates of the same names draw them."""
