"""The Triton kernels. Only these modules import Triton.

Every kernel takes the table and a list of items, one for each of its programs. An item is three
int32: a slot, and two numbers that say which part of the slot's work is meant.

Programs never talk to each other within a launch. Within a program, several threads may hold
copies of one small value, so a barrier stands between the reading and the overwriting of such.
"""
