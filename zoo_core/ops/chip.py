"""The Ascend 910B's sizes and rates. Unless noted, they are from PyPTO's platform file A2A3.ini."""

CUBE_CORES = 24
VECTOR_CORES = 48
SCHEDULERS = 6  # AI CPUs, which hand tasks to the cores
CYCLES_PER_MICROSECOND = 1800  # the clock of PyPTO's cost model

MEMORY_BYTES = 64 * 2**30
L2_LINE_BYTES = 512  # the cache serves a run of adjacent bytes in whole lines
MEMORY_BYTES_PER_CYCLE = 32 * CUBE_CORES
L2_BYTES_PER_CYCLE = 110 * CUBE_CORES

# The buffers of one core. A matmul's operands pass through L1 into L0A and L0B, and its product
# accumulates in L0C. Vector ops work in the vector buffer, which PyPTO calls UB.
L1_BYTES = 512 * 1024
L0A_BYTES = 64 * 1024
L0B_BYTES = 64 * 1024
L0C_BYTES = 128 * 1024
VECTOR_BUFFER_BYTES = 192 * 1024
BLOCK_BYTES = 32  # a row of a tile takes a whole number of these

CUBE_EDGE = 16  # a cube core multiplies two 16 x 16 matrices of a 16-bit type each cycle
MULTIPLY_ADDS_PER_CYCLE = CUBE_EDGE**3 * CUBE_CORES

# From the pages of sum and topk in PyPTO's API reference.
REDUCTION_TILE_BYTES = 64 * 1024
REDUCTION_TILE_ROWS = 255
TOP_K_TILE_BYTES = 22 * 1024
