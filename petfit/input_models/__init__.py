"""What drives the tissue's kinetics: arterial blood, a blood pool in the image, or a reference.

Everything that differs between these is a method of `InputModel`, so no other code asks which one
it has. A new kind of input is one more subclass, and a line in `selection`.
"""
