# FORWARD
Examiner = object
