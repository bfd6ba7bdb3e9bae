"""Reading what `torch.save` writes, for the two formats of PyTorch.

`torch.load` does not serve here. Its safe mode refuses a file with any object that it does not
know, such as the arguments that most training scripts save, and the other mode runs the file's
code. It also verifies no checksum, and importing PyTorch alone takes over 200 MB.

So `layouts` finds the pickle and the storages, `unpickling` describes the pickle without running
it, `objects` searches that description for numbers, and `tensors` makes views of the storages.
"""
