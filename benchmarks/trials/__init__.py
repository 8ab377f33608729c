"""What is measured. A trial is a function that runs in a fresh process, in an empty folder.

It returns its figures by name, or raises if the work was not all done.
"""
