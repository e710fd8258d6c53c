"""Every block size and cost that the planner works with. Work is counted in rough cycles of one core.

A name in capitals is the same on every machine, so it may shape a sum: choose a form, a chain or a split. A name in
lower case follows the machine's caches. Like the thread count, it may only cut independent outputs, pack an operand or
fetch ahead, none of which changes a bit.
"""

from functools import cache
from math import inf

from fastops._core import native
from fastops._support import machine
from fastops._support.system import Cache

KB, MB = 1 << 10, 1 << 20


class Target:
    # Threads.
    SMALLEST_TASK = 3_000  # handing a task to another core costs about a third of this
    TASK_CYCLES = 500  # for taking a task and opening its blocks
    TASKS_PER_THREAD = 4  # so that a slow thread's work can be taken over
    SPARE_TASK = 24_000  # the least work of each of those further tasks
    PLENTY_OF_TASKS = 8  # a thread; with so many, how they divide no longer matters
    LAGGING_SHARE = 0.15  # of a task: what a thread that fell behind adds at the end
    SMALLEST_REGION = 14_000  # of shareable work for every two threads of a team; less stays on the calling thread
    HANDOVER = 12_000  # the same for each further shared wave: it moves data between the cores' caches

    # Long sums.
    SMALLEST_SPLIT = 12_000  # a split must also repay the adding of its partial sum
    MOST_SPLITS = 64  # enough for the largest teams
    SPLIT_BYTES = 1 * MB  # for all partial sums of one reduction
    LONGEST_CHAIN = (
        256  # additions to one number in a split; each may round the same way, so errors grow with the count
    )
    SHORTEST_SPLIT = 256  # items of a reduced axis, against which a partial sum is small
    SHORTEST_ROW_SPLIT = 64  # the same for the rows of a matrix

    # Passes over memory: the cycles for one vector, unless it says otherwise.
    PASS_CYCLES = 3  # if it only moves
    TRANSPOSE_CYCLES = 6  # if it transposes squares in registers
    FAR_TRANSPOSE_CYCLES = (
        20  # the same for a whole array, whose lines come from afar in an order that no prefetcher follows
    )
    NARROW_TRANSPOSE_CYCLES = 1  # for each element, if a matrix has too few columns to fill those squares
    GATHER_CYCLES = 15  # if it collects single elements
    CHEAP_CYCLES, COSTLY_CYCLES = 2, 14  # of an elementwise operation without and with a polynomial
    RANDOM_CYCLES = 8  # for the generator's rounds
    UPDATE_CYCLES, MOMENT_CYCLES = 8, 5  # of an optimizer, and for each moment that it keeps
    POOL_CYCLES = 5  # for each pixel of a window
    NORM_CYCLES, NORM_GRAD_CYCLES = 10, 12  # of a layer norm, which passes over each row three times
    POWER_CYCLES = 30  # for a logarithm and an exponential
    LOSS_CYCLES, LOSS_ROW_CYCLES = 20, 100  # of a loss on a softmax; each row also has a scalar logarithm
    FEW_CLASSES, ENOUGH_ROWS = 32, 8  # so few classes, and enough rows, are transposed to give each row a lane
    TRANSPOSED_LOSS_CYCLES = 250  # for transposing a vector of rows both ways, and their logarithms
    LOOKUP_CYCLES = 4  # for finding one row of a table
    SORT_CYCLES = 8  # for counting an index, and then putting it in its place
    BIN_CYCLES, FULL_BIN = 6, 8  # for adding a number to its bin; and the numbers in each that repay a split's own bins
    CHAIN_CYCLES = 8  # for a step of a product of one narrow tile, which packs its row and waits for the sum before
    SELECT_CYCLES, SHORTEST_SELECTION = 6, 2048  # for each element of a partition; a shorter row is sorted instead
    STACKED_ROWS = 32  # up to which a loop keeps the operands of a weight's gradient, and multiplies them at its end
    LONGEST_PERIOD = 64  # elements of a broadcast row that `map` gathers once, and not for each chunk
    SCAN_CYCLES = 3  # for a step of a running sum, which waits for the one before
    MERGE_CYCLES, SHORTEST_MERGE = 8, 4096  # for each level of a sort; and the least part of a row that a task sorts
    CSR_CYCLES = 3  # for each element of a sparse matrix, and each vector of the other operand's row
    CSR_SHARE = 2  # such elements for each row of a partial result, at least
    JOIN_CYCLES = 12  # for joining the lanes of one row
    SHORT_ROW_CYCLES = 5  # the same if a square of rows is transposed and joined at once
    ROW_CYCLES = 40  # for a row that is joined and then scaled
    SMALLEST_PLANE = (
        48  # pixels from which batch norm works along planes, rather than transposing them to channels-last
    )
    SHORT_AXIS = 32  # of a softmax: so many rows can be streamed side by side
    FLAT_BLOCK = 256  # elements; tasks of a flat pass begin at multiples, so they share no cache line
    COPY_COLUMNS = 64  # the same for a copy
    TRANSPOSED_ROWS = 256  # of one task, whose half-written lines stay in L1
    SMALLEST_TRANSPOSED = 256  # elements from which `copy` transposes an input faster than `map` gathers it
    CHUNK_BYTES = 4 * KB  # of each place of a map: enough to hide the cost of starting a step
    STREAMING_BYTES = 16 * MB  # a result this large would only push its own operands out of the cache

    # Register tiles: the cycles for one vector of one row.
    LOWEST_TILE = 4  # a tile of fewer rows loads too much for what it multiplies, unless there are no more
    STEP_CYCLES = 0.5  # two multiply-adds a cycle
    NARROW_STEP_CYCLES = 0.65  # a tile of one vector needs a load for each of them
    STORE_CYCLES = 3  # for the epilogue
    GROUP_STORE_CYCLES = 25  # the same for a channel multiplier, whose short sums hide no wait for a line
    PACK_CYCLES, TRANSPOSED_PACK_CYCLES = 2.5, 7  # for a vector of an operand that is copied, or transposed
    DOT_STEP_CYCLES, DOT_JOIN_CYCLES = 0.57, 2.5  # of the dot form, for a vector along k and for adding its lanes

    # Matrix products.
    K_BLOCK_BYTES = 2 * KB  # of one row of A; a strip of such rows stays in L1
    DOT_K_BLOCK_BYTES = 8 * KB  # four such columns of B stay in L1
    DOT_UNIT = 16  # columns of a task of the dot form: a cache line of the result
    DOT_FETCH_BYTES = 3 * MB  # below this, or with next to no arithmetic, the hardware's prefetcher does better alone
    STRIP_BLOCK = 48  # rows of A; a multiple of most tile heights and of every vector length
    KEPT_ROWS, KEPT_BLOCKS = 1024, 4  # so many rows of A are packed or listed once for so many blocks of B
    LIST_CYCLES = 4  # for listing a vector of A
    DRAW_CYCLES = 8  # weighed against that: for drawing a vector of B from L3, or from the core that wrote it
    EDGE_CYCLES = 30  # for each row that two tasks write parts of: they share a cache line, and break the stream
    FEW_ROWS = 12  # up to here each element of B is used too seldom to repay packing
    MANY_ROWS = 128  # from here on even a small B repays it, if tiles are narrow: its loads no longer straddle lines
    NARROW_ROW_BYTES = 512  # rows of B this close together are as good as packed
    SMALL_B_BYTES = 128 * KB  # and so is a B of this size
    STREAMING_ROWS = 96  # of A, up to which reading a large B takes about as long as multiplying by it
    OVERLAPPED_BLOCKS = 4  # packed weights are then fetched ahead, in blocks so many times narrower than usual
    STREAMED_B_BYTES, STREAMED_STEPS = 512 * KB, 16  # a larger B is then read so many rows at a time, from end to end
    PACKED_STREAMED_B_BYTES, PACKED_STREAMED_STEPS = 2 * MB, 128  # the same if it is packed on the way
    SMALL_RESULT, FEW_MATRICES = 16_384, 8  # too few elements and matrices to give every thread a task
    SHORTEST_K_SPLIT = 1024  # steps, against which a partial result is small
    STREAMED_RESULT, STREAMED_SPLIT = 65_536, 64  # the same two for a streamed B; the steps are for each FEW_ROWS of A
    WAY_BYTES = 4 * KB  # addresses this far apart fall in the same set of L1
    PAGE_BYTES, MAPPED_BYTES = 4 * KB, 256 * KB  # the first-level TLB holds about 64 pages
    FAR_STEP_BYTES = 16 * KB  # steps of a transposed A this far apart miss the TLB as well as the cache
    NEAR_A_BYTES, MANY_PANELS = 64 * KB, 8  # wide tiles pack a transposed A that spans more, and meets so many panels
    BUSY_BLOCK = 12_000  # a shorter block is over before a line that is fetched ahead arrives

    # Skipping zeros, which changes no bit.
    SPARSE_DEPTH, SPARSE_VECTORS = 32, 5  # of B: with fewer steps or columns, a list costs more than it saves
    SPARSE_PIXEL_BYTES = 768  # with a large filter, the most that a pixel counts towards the size of its block
    SPARSE_PROMISE = 0.93  # the dot form cannot skip, so it must be this much faster than the dense tiles
    SPARSE_PANELS = 16  # of a task of a filter's gradient, to repay its lists
    SPARSE_BLOCK = 10_000  # against which looking for zeros is nothing
    # By the bytes of a vector: a factor on the costs in kernels/sparse.h. It is cautious where they are not measured.
    SPARSE_HANDICAPS = {16: 1.5, 32: 1.0, 64: 1.05}

    # Lower precision. The smallest weights that repay rounding the other operand, as (either side, elements).
    SMALLEST_FOURFOLD = 16, 1 << 13  # where int8 multiplies four times as fast
    SMALLEST_TWOFOLD = 32, 1 << 14  # for bfloat16, and for int8 without a dot product
    SMALLEST_REQUANTISED = 128, 1 << 17  # in training, where the weights are rounded in every step too
    COUNTED_TAPS = 4  # a filter counts up to so many times, since each rounded input then meets several of its taps
    FEWEST_QUANTISED_CHANNELS = 16  # a first convolution has fewer: it would lose the most, and gain the least
    FEWEST_USES = 32  # of each input, to repay the passes that round it
    FEWEST_INT16_CHANNELS = 64  # in and out, from which Winograd's form repays rounding its tiles
    QUANTISE_CYCLES = 5  # for finding a vector's range, and then its bytes
    QUANTISED_BYTES = 2 * MB  # of float weights that are quantised at once

    # Recurrent layers.
    RECURRENT_SAMPLES = 48  # of a task: enough to repay reading the weights, while their gates stay in the cache

    # Attention.
    HEAD_CYCLES = 200  # for packing one product's operand and setting out its tiles
    UNEVEN_TASKS = 2  # times as many tasks, where their work differs: under a causal mask, and in a ragged batch

    # Direct convolutions.
    CHAIN_STEPS = 512  # that are summed in registers
    BLOCK_PIXELS = 1024  # their tables of offsets stay in L1
    GRAD_BLOCK_PIXELS = 512  # the length of one chain of the filter's gradient
    FEWEST_TAP_STEPS = 8  # that fill a tile, if the filter's gradient is summed tap by tap
    PART_CYCLES = 200  # for listing the pixels of a block that have the same taps, and starting their tiles
    LONG_PART = 128  # pixels; parts that long on average repay adding to the gradient once for each
    TAP_CHANNELS = 64  # that such a sum is taken to need in the cache at once
    FEWEST_PIXELS = 24  # of a block: enough to fill some tiles, whatever they take
    BLOCK_BYTES = 192 * KB  # the input under a block of pixels stays in any L2
    PAIRING_GAIN = 0.97  # pairs must save more than the shuffles at a tile's end cost
    PACKED_STEPS = 256  # of one task of packing, whose source lines stay in L1 until all their taps are taken
    DEPTHWISE_STEP_CYCLES = 1.0  # each multiply-add loads a vector of its own
    SPREAD_CYCLES = 2  # for moving the lanes of one vector of the input to their outputs
    OUTPUTS_PER_PATCH = 2  # from which transposing the patches under a kernel costs less than transposing the filter
    SHARE_CYCLES, FOLD_CYCLES = 1.5, 10  # of a folded dx: for gathering one share, and for each pixel
    SHARES_BYTES = 4 * MB  # it takes as many images at once as keep their shares in L3
    LARGEST_SHARES_BYTES = 64 * MB  # of one image; beyond, the memory is worth more than the time

    # Winograd's form.
    WINOGRAD_CHANNELS = 1024  # at most: the kernel sums them in one chain, whose rounding error grows with its length
    WINOGRAD_GROUP_CHANNELS = 32  # at least, for each group of a frozen convolution, to repay a pass of its own
    TRANSFORM_CYCLES = 4  # for one vector at one point
    CACHE_RATE, MEMORY_RATE = 12, 5  # bytes a cycle at which one core draws a small filter, and a large one
    CACHED_FILTER_BYTES = 768 * KB  # between the two
    UNHIDDEN_SHARE = 0.2  # drawing the filter and multiplying overlap, but for this much of the shorter
    GRAD_BLOCK_TILES = 48  # the length of one chain of the filter's gradient
    GRAD_CHANNELS = 64  # of a task, in and out: fewer would transform each tile more often, and more would leave L2
    FEWEST_STRIPS = 4  # of tiles in a block, to repay reading a filter from afar

    def __init__(self, l1_bytes: int, l2_bytes: int, early_intel: bool = False) -> None:
        """The bytes are those of the data caches that fall to one hardware thread.

        Intel's cores from before Ice Lake have ten buffers for lines on their way to L1, and a tile's loads wait while
        prefetches hold those. Their own prefetcher follows a matrix's rows well. A miss in their TLB costs more, too.
        """
        self.l1_bytes, self.l2_bytes = l1_bytes, l2_bytes
        self.strip_lines = l1_bytes // 128  # the half of L1's lines that a strip of A can count on
        self.all_chunks_bytes = l1_bytes * 3 // 4  # of all places of a map together
        self.stretch_bytes = l1_bytes * 3 // 4  # of B, which the rows of a sparse product pass by
        self.resident_bytes = l2_bytes * 3 // 4  # an operand up to this size waits in L2; a larger one is fetched ahead
        self.unfetched_bytes = inf if early_intel else self.resident_bytes  # the same for a matrix product
        self.unpacked_panels = 1 if early_intel else 2  # of B, too few to repay packing an A that misses the TLB
        self.packed_b_bytes = l2_bytes // 2  # a block of B, beside the strips of A and C and some of the next block
        self.gradient_bytes = l2_bytes // 2  # the part of a filter's gradient that a task adds to
        self.tiles_bytes = l2_bytes // 4  # of a block of transformed tiles, beside a filter that waits in L2
        self.streamed_tiles_bytes = l2_bytes  # the same if it does not, since each block then reads it from afar


def caches_per_thread(caches: dict[int, Cache], crowded: bool) -> tuple[int, int]:
    """The bytes of L1 and L2 that fall to one thread. Where the system does not say, those of the smaller CPUs in use.

    A thread has a core to itself, unless the team is `crowded` onto the cores' further hardware threads.
    """
    known = {level: each for level, each in caches.items() if each.nbytes and each.sharers}
    siblings = known[1].sharers if 1 in known and not crowded else 1
    shares = {level: each.nbytes * siblings // each.sharers for level, each in known.items()}
    # Some virtual machines report sizes that no core has.
    return min(max(shares.get(1, 32 * KB), 16 * KB), 64 * KB), min(max(shares.get(2, 512 * KB), 256 * KB), 2 * MB)


@cache
def current(threads: int) -> Target:
    crowded = threads > native.count_cores(machine.usable_cpus())
    return Target(*caches_per_thread(machine.TOPOLOGY.caches, crowded), native.is_early_intel())
