"""`paddle.v2.activation`. The longer names are those of v2's configuration files."""

__all__ = [
    "Abs",
    "AbsActivation",
    "BRelu",
    "BReluActivation",
    "Base",
    "BaseActivation",
    "Exp",
    "ExpActivation",
    "Identity",
    "IdentityActivation",
    "Linear",
    "LinearActivation",
    "Log",
    "LogActivation",
    "Reciprocal",
    "ReciprocalActivation",
    "Relu",
    "ReluActivation",
    "STanh",
    "STanhActivation",
    "SequenceSoftmax",
    "SequenceSoftmaxActivation",
    "Sigmoid",
    "SigmoidActivation",
    "SoftRelu",
    "SoftReluActivation",
    "SoftSign",
    "SoftSignActivation",
    "Softmax",
    "SoftmaxActivation",
    "Sqrt",
    "SqrtActivation",
    "Square",
    "SquareActivation",
    "Tanh",
    "TanhActivation",
]


class Base:
    """An activation. `name` is how a ModelConfig spells it."""

    name: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Abs(Base):
    """|x|."""

    name = "abs"


class BRelu(Base):
    """x, clipped to between 0 and 24."""

    name = "brelu"


class Exp(Base):
    """e to the power of x."""

    name = "exponential"


class Linear(Base):
    """No activation."""

    name = ""


class Log(Base):
    """The natural logarithm."""

    name = "log"


class Reciprocal(Base):
    """1 / x."""

    name = "reciprocal"


class Relu(Base):
    """max(x, 0)."""

    name = "relu"


class STanh(Base):
    """1.7159 tanh(2x / 3)."""

    name = "stanh"


class SequenceSoftmax(Base):
    """Softmax along each sequence, of a layer of size 1. The input must be fed with a LoD."""

    name = "sequence_softmax"


class Sigmoid(Base):
    """1 / (1 + exp(-x))."""

    name = "sigmoid"


class SoftRelu(Base):
    """log(1 + exp(x)), with x clipped to between -40 and 40."""

    name = "softrelu"


class SoftSign(Base):
    """x / (1 + |x|)."""

    name = "softsign"


class Softmax(Base):
    """Softmax over the whole row."""

    name = "softmax"


class Sqrt(Base):
    """The square root."""

    name = "sqrt"


class Square(Base):
    """x squared."""

    name = "square"


class Tanh(Base):
    """The hyperbolic tangent."""

    name = "tanh"


Identity = Linear
AbsActivation = Abs
BReluActivation = BRelu
BaseActivation = Base
ExpActivation = Exp
IdentityActivation = Identity
LinearActivation = Linear
LogActivation = Log
ReciprocalActivation = Reciprocal
ReluActivation = Relu
STanhActivation = STanh
SequenceSoftmaxActivation = SequenceSoftmax
SigmoidActivation = Sigmoid
SoftReluActivation = SoftRelu
SoftSignActivation = SoftSign
SoftmaxActivation = Softmax
SqrtActivation = Sqrt
SquareActivation = Square
TanhActivation = Tanh
