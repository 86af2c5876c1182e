"""From stages to a plan: what runs in place, what shares a loop, and where each buffer lies."""
