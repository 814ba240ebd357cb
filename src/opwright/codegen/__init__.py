"""From scheduled kernels to code: loop IR, lowering, vector maths and the emitter."""
