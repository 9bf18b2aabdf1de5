"""An encoder and its decoder, in the files that optimum exports, as one model.

`joining` makes one graph of the encoder and the decoder's first step, which holds every weight. That graph is observed
and planned like any other, on the texts that `generating` has the float model write. `carrying` then takes the plan
over to each file, so that the steps with a cache use the same codes and ranges as the first.
"""
