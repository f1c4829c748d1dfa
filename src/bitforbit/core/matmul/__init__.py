"""Matrix products whose bits ignore batch, layout, threads and device.

`reference` defines the order of each sum. `cpu.Product` and `cuda.Product` take three layouts of one type:
out (*batch, m, n), a (*batch, m, k) and b (*batch, k, n), with any strides. They are then called with
addresses. `out` must not overlap the others. A new shape compiles nothing. Beside float32, `b` may be of a
half type, which is widened as it is read.
"""
