// An arena has a tensor's copy between two guards, which repeat a pattern of 8 bytes.
//
// These kernels go from the byte LO to the byte HI, and each work-item takes 64 bytes. The copy
// lies from START to END, and is left out unless HAS_KEPT. LO and START are multiples of 64.
#define LO job.s0
#define START job.s1
#define END job.s2
#define HI job.s3
#define PATTERN job.s4
#define HAS_KEPT job.s5

ulong place_of_item(ulong8 job)
{
    const ulong at = LO + 64 * (ulong)get_global_id(0);
    return HAS_KEPT || at < START ? at : at + (END - START) / 64 * 64;
}

bool is_all_guard(ulong8 job, ulong at)
{
    return at < START || (at >= END && at + 64 <= HI);
}

uchar pattern_at(ulong8 job, ulong byte)
{
    return (uchar)(PATTERN >> (8 * (byte % 8)));
}

__kernel void paint(__global uchar *arena, ulong8 job)
{
    const ulong at = place_of_item(job);
    if (is_all_guard(job, at))
        *(__global ulong8 *)(arena + at) = (ulong8)(PATTERN);
    else
        for (ulong byte = max(at, END); byte < min(at + 64, HI); byte++)
            arena[byte] = pattern_at(job, byte);
}

// Sets the flag if a guard has changed, or if the copy differs from `kept`.
__kernel void scan(__global const uchar *arena, ulong8 job, __global const uchar *kept,
                   __global int *flag)
{
    const ulong at = place_of_item(job);
    ulong8 differences = (ulong8)(0);
    if (is_all_guard(job, at))
        differences = *(__global const ulong8 *)(arena + at) ^ (ulong8)(PATTERN);
    else if (at + 64 <= END)
        differences = *(__global const ulong8 *)(arena + at)
            ^ *(__global const ulong8 *)(kept + (at - START));
    else
        for (ulong byte = HAS_KEPT ? at : max(at, END); byte < min(at + 64, HI); byte++)
            differences.s0 |=
                arena[byte] ^ (byte < END ? kept[byte - START] : pattern_at(job, byte));
    const ulong4 four = differences.lo | differences.hi;
    if (four.x | four.y | four.z | four.w)
        *flag = 1;
}
