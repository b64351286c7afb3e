"""Ministral 8B: a Mistral whose `layer_types` give only some layers the window. The base class reads those."""

from aot.architectures.families.mistral import Mistral


class Ministral(Mistral):
    pass


FAMILY = Ministral
