"""`accuracy`: how many digits of a result are right, and which line lost the others.

The user's function is called once, as it is. Its operations are recorded, and all the rest is done
on that record: so no side effect happens twice, and the random numbers are the call's own.

- `recorder` turns the call into a `program`. `gaps` finds where values left the array library or
  came into it unseen, and `exports` checks whether Python may have acted on their errors.
- `replay` runs a program again, each step in a type of our choice. With all in float64 that gives
  the reference. `errors` measures an array against it, and `judge` a whole result.
- If the result is inaccurate, `expansion` takes compiled programs apart, and `lockstep` runs both
  precisions side by side. `trail` follows one wrong element back, `blame` picks the step on that
  trail at which the digits went, and `causes` and `remedies` put it into words.
- `wider` searches for the lines that need a wider type.
- `api` has the function, and `result` what it returns.

What differs between libraries is behind `instrument.widening.Widener`.
"""
