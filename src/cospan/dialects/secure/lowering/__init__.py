"""From a placed program to the circuit of its protocol."""
