"""One transformer, put together from a family's anatomy and written for one device.

Tensor names end in their shape: b batch, s sequence, d hidden, h heads, e head width, v vocabulary.
"""
