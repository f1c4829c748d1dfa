"""Sample graphs, for `fuse bench` and `fuse show` without a path."""

SAMPLES = """
# A bias and the tanh form of GELU.
graph(%x : Float(1024, 1024, strides=[1024, 1]), %bias : Float(1024, strides=[1])):
  %one : int = prim::Constant[value=1]()
  %form : str = prim::Constant[value="tanh"]()
  %shifted : Tensor = aten::add(%x, %bias, %one)
  %y : Tensor = aten::gelu(%shifted, %form)
  return (%y)

# The gates of an LSTM cell.
graph(%gates : Float(256, 4096, strides=[4096, 1]), %cell : Float(256, 1024, strides=[1024, 1])):
  %one : int = prim::Constant[value=1]()
  %i : Tensor, %f : Tensor, %g : Tensor, %o : Tensor = prim::ConstantChunk[chunks=4, dim=1](%gates)
  %write : Tensor = aten::sigmoid(%i)
  %keep : Tensor = aten::sigmoid(%f)
  %news : Tensor = aten::tanh(%g)
  %read : Tensor = aten::sigmoid(%o)
  %kept : Tensor = aten::mul(%keep, %cell)
  %written : Tensor = aten::mul(%write, %news)
  %cell.1 : Tensor = aten::add(%kept, %written, %one)
  %squashed : Tensor = aten::tanh(%cell.1)
  %hidden : Tensor = aten::mul(%read, %squashed)
  return (%hidden, %cell.1)

# An upwind flux, from views that leave out a grid's borders.
graph(%speed : Double(100, 100, 62, strides=[6528, 64, 1]),
      %left : Double(100, 100, 62, strides=[6528, 64, 1]),
      %right : Double(100, 100, 62, strides=[6528, 64, 1]),
      %width : Double(100, 1, 1, strides=[1, 1, 1]),
      %dt : float):
  %zero : int = prim::Constant[value=0]()
  %forward : Tensor = aten::gt(%speed, %zero)
  %upwind : Tensor = aten::where(%forward, %left, %right)
  %flux : Tensor = aten::mul(%speed, %upwind)
  %scaled : Tensor = aten::mul(%flux, %dt)
  %change : Tensor = aten::div(%scaled, %width)
  return (%change)
"""
