/* An arena allocator for decoded values. Unlike palloc, it can be used on helper threads. */
#pragma once

#include <setjmp.h>
#include <stddef.h>

typedef struct Arena
{
    struct ArenaBlock *blocks;
    char *next;
    size_t free_bytes;
    size_t size;           /* total bytes in all blocks */
    jmp_buf out_of_memory; /* longjmp target for a failed allocation; set by the caller */
} Arena;

/* Returns uninitialized memory, never NULL. A failed allocation jumps to arena->out_of_memory. */
void *arena_alloc(Arena *arena, size_t size);

/* Formats a string in the arena. The result is truncated to 399 bytes. */
char *arena_printf(Arena *arena, const char *format_string, ...)
    __attribute__((format(printf, 2, 3)));

/* Frees all allocations. The arena can be reused. */
void arena_free(Arena *arena);
[[noreturn]] void arena_raise_out_of_memory(Arena *arena);
