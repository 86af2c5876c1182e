"""Lowering a placed program to one program for each party, and running those."""
