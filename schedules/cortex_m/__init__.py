"""Cortex-M microcontrollers: the DSP instructions of the M4, M7 and M33, and the M55's Helium."""
