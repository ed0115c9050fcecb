"""How text becomes numbers, dates, booleans and levels, in a file and in a frame alike."""
