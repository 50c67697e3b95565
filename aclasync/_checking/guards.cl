// Sets the flag if a byte of the arena, from lo to hi, is not what it should be.
//
// From start to end the arena has a tensor's copy. That should equal `kept`, unless has_kept is 0.
// Every other byte is a guard, and should repeat the pattern. Each item takes 16 bytes, and start
// is a multiple of that.
__kernel void scan(__global const uchar *arena, __global const uchar *kept, __global int *flag,
                   ulong lo, ulong hi, ulong start, ulong end, ulong pattern, int has_kept)
{
    const ulong at = (lo & ~(ulong)15) + 16 * (ulong)get_global_id(0);
    if (at >= hi)
        return;
    const bool is_guard = at < start || at >= end;
    if (at + 16 <= hi && (is_guard || at + 16 <= end)) {
        if (is_guard || has_kept) {
            const ulong2 found = *(__global const ulong2 *)(arena + at);
            const ulong2 wanted =
                is_guard ? (ulong2)(pattern) : *(__global const ulong2 *)(kept + (at - start));
            if (found.x != wanted.x || found.y != wanted.y)
                *flag = 1;
        }
        return;
    }
    for (ulong byte = at; byte < at + 16 && byte < hi; byte++) {
        if (byte >= end ? arena[byte] != (uchar)(pattern >> (8 * (byte % 8)))
                        : has_kept && arena[byte] != kept[byte - start])
            *flag = 1;
    }
}
