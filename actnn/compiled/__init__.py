"""A compressed model under the user's own `torch.compile`.

`markers` shows in Dynamo's graph where each compressed module begins and ends. `splitting` cuts
that graph at the blocks. `running` derives each block's graph, and runs it with the usual cut.
"""
