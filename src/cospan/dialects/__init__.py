"""Ragged, fixed-point and secure programs. Each package has its type rules, its lowering and its calling."""

# No dialect's code runs before the checker has the type rules of all.
from cospan.dialects.fixed import type_rules as _fixed  # noqa: F401
from cospan.dialects.ragged import type_rules as _ragged  # noqa: F401
from cospan.dialects.secure import options as _options  # noqa: F401
from cospan.dialects.secure import type_rules as _secure  # noqa: F401
