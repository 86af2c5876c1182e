"""Each package turns a verified program into something that runs."""
