"""Recordings: a function's commands, checked once and replayed as one.

A `recorder` turns what the function calls into `operations`, and gives it `stand_ins` for its
`arguments`. That is done twice, and a `comparison` refuses a function whose calls differ.

A `contract` checks each later call. Besides the arguments it checks what is `outside` the function:
the values and the `outside_arrays` that a `survey` has found by following the `reads` in its code.

A `script` has the operations as driver calls, on memory that is still to be found. A `plan` has the
same calls ready for real memory and one queue, and is kept in a `workspace`. A `playback` is the
step of one command that uses all these. `state` is what a recording keeps for them.
"""
