"""What the importers share: what is known of a wire, and arranging flat boxes into layers."""
