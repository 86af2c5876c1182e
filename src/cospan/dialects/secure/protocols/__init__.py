"""Three-party replicated secret sharing, written as one program in which each wire has its holders."""
