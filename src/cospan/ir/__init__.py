"""The intermediate representation: operations, programs in SSA form, and how they are built and verified."""
