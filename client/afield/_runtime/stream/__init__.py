"""The stream to one worker: a queue of instructions, and the threads that pack and send them."""
