"""Ragged, fixed-point and secure programs. Each package has its type rules, its lowering and its calling."""
