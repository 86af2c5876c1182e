"""What a call needs beside the machine code: its memory, its frame and its state."""
