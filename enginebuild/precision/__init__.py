"""Write a precision into a graph, see on the CPU what the GPU will make of it, and mend what misses."""
