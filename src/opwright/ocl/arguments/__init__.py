"""What a call's arguments mean: their schema, their device, and the ints that are passed at run time."""
