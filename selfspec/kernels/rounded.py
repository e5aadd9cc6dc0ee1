"""How weights are rounded to integers of 4, 6 or 8 bits. It needs no data.

Each GROUP of an output's weights has a scale and a minimum, both in fp16, and a weight becomes the
nearest scale * code + minimum. A last group that is not full is padded. In the rounded copy, the
codes span the group. For a target or an exit head, the two are then fitted to the codes by least
squares, a few times over, with an *importance* for each input's error.

A product rounds each group of its activations to int8 too. So the sum over a group is an exact
integer, and since groups are added in order, a row's result does not depend on the other rows.
"""

GROUP = 32
BITS = 4, 6, 8
LARGEST_ACTIVATION = 127  # The code of a group's largest magnitude.
LEAST_MAGNITUDE = 1e-30  # A group of activations counts as at least this large.
QUANTIZED = 16  # Words for a group of them: a cache line, so that no two threads write to one.
LARGEST_FP16 = 65504.0
REFITS = 4
LEAST_VARIANCE = 1e-4  # Of a group's codes, over their range squared. Less fixes no line.


def groups_in(inputs: int) -> int:
    return -(-inputs // GROUP)


def rounded_bytes(outputs: int, inputs: int, bits: int) -> int:
    return outputs * groups_in(inputs) * (GROUP * bits // 8 + 4)
