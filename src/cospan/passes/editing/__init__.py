"""Editing by path: finding layers, replacing them, tapping and patching their values, and cutting there."""
