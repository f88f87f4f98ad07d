"""What [masks] and [keypoints] share. They ride on a task's detection head, and have no predictions of their own.

A rider gives some values for each of that head's predictions, and maps of the whole image. The values of a prediction
that found an object, read together with the maps, describe that object.
"""
