"""Matrix products of every dtype, with run-time sizes and strides."""
