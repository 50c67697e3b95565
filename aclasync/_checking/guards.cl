// An arena has a tensor's copy between two guards, which repeat a pattern of 8 bytes.
//
// These kernels go from the byte LO to the byte HI. The copy lies from START to END, and MODE says
// what is done with it. A work-group takes one tile, and never one that has both guard and copy.
#define TILE 4096
#define LO job.s0
#define START job.s1
#define END job.s2
#define HI job.s3
#define PATTERN job.s4
#define MODE job.s5
#define OTHER job.s6  // It is where the copy is in the other buffer, or else the blank pattern.
#define TOKEN job.s7  // The flag is raised while it holds this.

enum { SKIP, LOAD, BLANK, COMPARE, KEEP };

typedef struct { ulong at, end; bool is_copy; } Tile;

// The second guard's tiles start at multiples of TILE, wherever the copy ends.
Tile tile_of(ulong8 job)
{
    const ulong before = (START - LO + TILE - 1) / TILE;
    const ulong within = MODE == SKIP ? 0 : (END - START + TILE - 1) / TILE;
    const ulong index = get_group_id(0);
    Tile tile;
    tile.is_copy = index >= before && index < before + within;
    if (index < before) {
        tile.at = LO + index * TILE;
        tile.end = min(tile.at + TILE, START);
    } else if (tile.is_copy) {
        tile.at = START + (index - before) * TILE;
        tile.end = min(tile.at + TILE, END);
    } else {
        const ulong at = (END / TILE + index - before - within) * TILE;
        tile.at = max(at, END);
        tile.end = min(at + TILE, HI);
    }
    return tile;
}

// A tile goes in vectors if it is whole and aligned in all its buffers, and else in bytes.
#define IS_WHOLE(addresses) (tile.end - tile.at == TILE && (addresses) % sizeof(ulong2) == 0)
#define EACH(count) for (size_t i = get_local_id(0); i < (count); i += get_local_size(0))
#define EACH_VECTOR EACH(TILE / sizeof(ulong2))
#define EACH_BYTE EACH(tile.end - tile.at)
#define AS_VECTORS(bytes) ((__global ulong2 *)(bytes))

uchar byte_of(ulong pattern, ulong at)
{
    return (uchar)(pattern >> (8 * (at % 8)));
}

void copy(Tile tile, __global uchar *to, __global const uchar *from)
{
    if (IS_WHOLE((size_t)to | (size_t)from))
        EACH_VECTOR AS_VECTORS(to)[i] = AS_VECTORS(from)[i];
    else
        EACH_BYTE to[i] = from[i];
}

// Paints the guards. It also loads the copy from `source`, or makes it blank.
__kernel void stage(__global uchar *arena, ulong8 job, __global const uchar *source)
{
    const Tile tile = tile_of(job);
    __global uchar *own = arena + tile.at;
    const ulong pattern = tile.is_copy ? OTHER : PATTERN;
    if (tile.is_copy && MODE == LOAD)
        copy(tile, own, source + (OTHER + tile.at - START));
    else if (IS_WHOLE((size_t)own))
        EACH_VECTOR AS_VECTORS(own)[i] = (ulong2)(pattern);
    else
        EACH_BYTE own[i] = byte_of(pattern, tile.at + i);
}

// Raises the flag if a guard has changed. It also compares the copy with `kept`, or keeps it there.
__kernel void scan(__global uchar *arena, ulong8 job, __global uchar *kept, __global ulong *flag)
{
    const Tile tile = tile_of(job);
    __global uchar *own = arena + tile.at;
    ulong2 differences = (ulong2)(0);
    if (tile.is_copy) {
        __global uchar *other = kept + (tile.at - START);
        if (MODE == KEEP)
            copy(tile, other, own);
        else if (IS_WHOLE((size_t)own | (size_t)other))
            EACH_VECTOR differences |= AS_VECTORS(own)[i] ^ AS_VECTORS(other)[i];
        else
            EACH_BYTE differences.s0 |= own[i] ^ other[i];
    } else if (IS_WHOLE((size_t)own))
        EACH_VECTOR differences |= AS_VECTORS(own)[i] ^ (ulong2)(PATTERN);
    else
        EACH_BYTE differences.s0 |= own[i] ^ byte_of(PATTERN, tile.at + i);
    if (any(differences != (ulong2)(0)))
        *flag = TOKEN;
}

// Copies a result to its tensor, unless the flag is raised.
__kernel void deliver(__global const uchar *arena, ulong8 job, __global uchar *target,
                      __global const ulong *flag)
{
    const Tile tile = tile_of(job);
    if (*flag != TOKEN)
        copy(tile, target + (OTHER + tile.at - START), arena + tile.at);
}
