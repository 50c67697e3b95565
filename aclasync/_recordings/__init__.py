"""Recordings: a function's calls, checked once and made again as one.

A `recorder` turns what the function calls into `operations`, and gives it `stand_ins` for its
`arguments`. The `rehearsal` does that twice, and a `comparison` refuses calls that differ.

A `contract` checks each later call. Besides the arguments it checks what is `outside` the function:
the values and the `outside_arrays` that a `survey` has found by following the `reads` in its code.

A `script` has the operations as driver calls, with slots for memory and numbers, and a `plan` has
the slots filled. A `playback` is the action that makes those calls. `running` places it, and
`state` is what a recording keeps between its calls.
"""
