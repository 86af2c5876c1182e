"""Which family builds each `model_type` of decoder."""

from collections.abc import Callable

from cospan import CospanError
from cospan.models import families, gpt2, t5
from cospan.models.config import Config
from cospan.models.decoder import Decoder

Family = Callable[[Config], Decoder]

FAMILIES: dict[str, Family] = {"gpt2": gpt2.from_config} | {
    f.__name__: f for f in (*families.DECODERS, t5.t5)
}


def register(model_type: str, family: Family) -> None:
    """Makes `load` build checkpoints of this `model_type` with `family(config)`, in place of any other.

    An option of the config that the family neither reads nor ignores is refused by name.
    """
    if not isinstance(model_type, str) or not callable(family):
        given = f"{model_type!r:.40} and {family!r:.40}"
        raise CospanError(f"register takes a model_type and a function of its config, not {given}")

    def build(config: Config) -> Decoder:
        decoder: object = family(config)
        if not isinstance(decoder, Decoder):
            raise CospanError(f"the family {model_type!r} must give a cs.models.Decoder, not {decoder!r:.80}")
        config.refuse_the_rest()
        return decoder

    FAMILIES[model_type] = build
