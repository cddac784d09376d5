#include "postgres.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/hashfn.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/fd.h"
#include "storage/latch.h"

#include "enrich/geoip/store.h"

/* The contents of this directory are excluded from base backups and persist across a restart. */
#define STORE_DIRECTORY PG_STAT_TMP_DIR
#define STORE_PREFIX "weblog_geoip."
#define UNUSED_COPY_TTL_SECONDS (7L * 24 * 3600)
#define NSECS_PER_SEC 1000000000L
#define MIN_SOURCE_AGE_NS (NSECS_PER_SEC / 2)
#define COPY_BUFFER_BYTES (1 << 20)

/*
 * The result of the last verification of a source, stored in the status file "<copy>.status".
 * flock() on that file serializes copying.
 */
typedef struct CopyStatus
{
    FileVersion source;
    char error_message[sizeof(((PrivateCopy *) NULL)->error_message)];
} CopyStatus;

static int64
convert_timespec_to_ns(struct timespec timestamp)
{
    return timestamp.tv_sec * NSECS_PER_SEC + timestamp.tv_nsec;
}

static FileVersion
get_file_version(const char *path)
{
    struct stat file_stat;

    if (stat(path, &file_stat) != 0)
        return (FileVersion){0};
    return (FileVersion){(int64) file_stat.st_ino, file_stat.st_size,
                         convert_timespec_to_ns(file_stat.st_mtim),
                         convert_timespec_to_ns(file_stat.st_ctim)};
}

static bool
is_same_version(FileVersion left_version, FileVersion right_version)
{
    return memcmp(&left_version, &right_version, sizeof left_version) == 0;
}

static bool
is_recently_changed(FileVersion version)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return llabs(convert_timespec_to_ns(now) - version.ctime_ns) < MIN_SOURCE_AGE_NS;
}

static bool
copy_bytes(int source_fd, int target_fd, int64 byte_count)
{
    char *buffer = palloc(COPY_BUFFER_BYTES);
    ssize_t bytes_read = 0;

    errno = ENOSPC; /* reported for a short write, which does not set errno */
    while (byte_count > 0 && (bytes_read = read(source_fd, buffer, COPY_BUFFER_BYTES)) > 0 &&
           write(target_fd, buffer, bytes_read) == bytes_read)
    {
        byte_count -= bytes_read;
        CHECK_FOR_INTERRUPTS();
    }
    pfree(buffer);
    return byte_count <= 0 || bytes_read == 0;
}

static bool
copy_and_sync_file(const char *source_path, const char *target_path, int64 byte_count)
{
    /* Without O_NONBLOCK, open() would block if source_path is a FIFO. */
    int source_fd = OpenTransientFile(source_path, O_RDONLY | O_NONBLOCK);

    if (source_fd < 0)
        return false;

    int target_fd = OpenTransientFile(target_path, O_WRONLY | O_CREAT | O_TRUNC);
    bool is_copied =
        target_fd >= 0 && copy_bytes(source_fd, target_fd, byte_count) && pg_fsync(target_fd) == 0;
    int saved_errno = errno;

    CloseTransientFile(source_fd);
    if (target_fd >= 0)
        CloseTransientFile(target_fd);
    errno = saved_errno;
    return is_copied;
}

/*
 * MMDB_get_entry_data_list is the only decoder of libmaxminddb that limits the nesting depth. Later
 * lookups rely on this check.
 */
static int
verify_record(MMDB_entry_s *entry)
{
    MMDB_entry_data_list_s *entry_data_list = NULL;
    int mmdb_status = MMDB_get_entry_data_list(entry, &entry_data_list);

    if (mmdb_status == MMDB_SUCCESS && entry_data_list->entry_data.type != MMDB_DATA_TYPE_MAP)
        mmdb_status = MMDB_INVALID_DATA_ERROR;
    for (MMDB_entry_data_list_s *list_node = entry_data_list;
         list_node && mmdb_status == MMDB_SUCCESS; list_node = list_node->next)
    {
        int string_length = (int) list_node->entry_data.data_size;

        if (list_node->entry_data.type == MMDB_DATA_TYPE_UTF8_STRING &&
            pg_encoding_verifymbstr(PG_UTF8, list_node->entry_data.utf8_string, string_length) !=
                string_length)
            mmdb_status = MMDB_INVALID_DATA_ERROR;
    }
    MMDB_free_entry_data_list(entry_data_list);
    return mmdb_status;
}

static int
verify_branch(uint8_t record_type, MMDB_entry_s *entry, uint8 *visited_bitmap)
{
    if (record_type == MMDB_RECORD_TYPE_INVALID)
        return MMDB_CORRUPT_SEARCH_TREE_ERROR;
    if (record_type != MMDB_RECORD_TYPE_DATA)
        return MMDB_SUCCESS;
    if (entry->offset >= entry->mmdb->data_section_size)
        return MMDB_CORRUPT_SEARCH_TREE_ERROR;

    uint8 *bitmap_byte = &visited_bitmap[entry->offset / BITS_PER_BYTE];
    uint8 bit_mask = 1 << (entry->offset % BITS_PER_BYTE);

    if (*bitmap_byte & bit_mask)
        return MMDB_SUCCESS;
    *bitmap_byte |= bit_mask;
    return verify_record(entry);
}

static int
verify_tree(const MMDB_s *database)
{
    uint8 *visited_bitmap = palloc0(database->data_section_size / BITS_PER_BYTE + 1);
    int mmdb_status = MMDB_SUCCESS;

    for (uint32 i = 0; i < database->metadata.node_count && mmdb_status == MMDB_SUCCESS; i++)
    {
        MMDB_search_node_s node;

        CHECK_FOR_INTERRUPTS();
        mmdb_status = MMDB_read_node(database, i, &node);
        if (mmdb_status == MMDB_SUCCESS)
            mmdb_status =
                verify_branch(node.left_record_type, &node.left_record_entry, visited_bitmap);
        if (mmdb_status == MMDB_SUCCESS)
            mmdb_status =
                verify_branch(node.right_record_type, &node.right_record_entry, visited_bitmap);
    }
    pfree(visited_bitmap);
    return mmdb_status;
}

/*
 * Verifies every node and record of the MMDB file at path, so that no lookup reads corrupt data.
 * Returns an error message, or NULL if the file is valid.
 */
static const char *
verify_database(const char *path)
{
    MMDB_s database;
    volatile int mmdb_status = MMDB_open(path, MMDB_MODE_MMAP, &database);

    if (mmdb_status != MMDB_SUCCESS)
        return "invalid or truncated MMDB file";
    PG_TRY();
    {
        mmdb_status = verify_tree(&database);
    }
    PG_FINALLY();
    {
        MMDB_close(&database);
    }
    PG_END_TRY();
    return mmdb_status == MMDB_SUCCESS
               ? NULL
               : psprintf("corrupt MMDB file: %s", MMDB_strerror(mmdb_status));
}

/*
 * Removes expired copies. Sources with a date in their name would otherwise leak one per update.
 * A copy without a status file, as left by 0.2.0, expires by its own modification time.
 */
static void
remove_unused_copies(void)
{
    DIR *directory = AllocateDir(STORE_DIRECTORY);
    struct dirent *directory_entry;

    while ((directory_entry = ReadDir(directory, STORE_DIRECTORY)) != NULL)
    {
        char *copy_path = psprintf("%s/%s", STORE_DIRECTORY, directory_entry->d_name);
        struct stat file_stat;

        if (strncmp(directory_entry->d_name, STORE_PREFIX, strlen(STORE_PREFIX)) == 0 &&
            strchr(directory_entry->d_name + strlen(STORE_PREFIX), '.') == NULL &&
            (stat(psprintf("%s.status", copy_path), &file_stat) == 0 ||
             stat(copy_path, &file_stat) == 0) &&
            time(NULL) - file_stat.st_mtime > UNUSED_COPY_TTL_SECONDS)
            unlink(copy_path);
    }
    FreeDir(directory);
}

/*
 * Replaces copy_path with source_path if that file is valid, and sets copy_status->error_message.
 * Returns false if copying failed, in which case the status must not be cached.
 */
static bool
copy_and_verify_source(const char *source_path, const char *copy_path, CopyStatus *copy_status)
{
    char *temp_path = psprintf("%s.new", copy_path);
    bool is_copied = copy_and_sync_file(source_path, temp_path, copy_status->source.size);
    const char *error_message = is_copied ? verify_database(temp_path) : pstrdup(strerror(errno));

    if (error_message == NULL &&
        !is_same_version(get_file_version(source_path), copy_status->source))
        error_message = "file was modified while being copied";
    if (error_message == NULL && rename(temp_path, copy_path) != 0)
        error_message = pstrdup(strerror(errno));
    unlink(temp_path);
    strlcpy(copy_status->error_message, error_message ? error_message : "",
            sizeof copy_status->error_message);
    if (error_message == NULL)
        remove_unused_copies();
    return is_copied;
}

static bool
lock_status_file(int status_fd, bool should_wait)
{
    while (flock(status_fd, LOCK_EX | LOCK_NB) != 0)
    {
        if (!should_wait || errno != EWOULDBLOCK)
            return false;
        WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 20, PG_WAIT_EXTENSION);
        ResetLatch(MyLatch);
        CHECK_FOR_INTERRUPTS();
    }
    return true;
}

/* Reads *copy_status, and returns true if it is still valid for source_version. */
static bool
read_current_status(int status_fd, FileVersion source_version, const char *copy_path,
                    CopyStatus *copy_status)
{
    if (pread(status_fd, copy_status, sizeof *copy_status, 0) != sizeof *copy_status)
        *copy_status = (CopyStatus){.source.size = -1};
    return is_same_version(copy_status->source, source_version) &&
           (copy_status->error_message[0] != '\0' || get_file_version(copy_path).size > 0);
}

static void
refresh_copy_if_stale(int status_fd, const char *source_path, const char *copy_path,
                      CopyStatus *copy_status)
{
    FileVersion version = get_file_version(source_path);
    bool has_copy = get_file_version(copy_path).size > 0;

    if (read_current_status(status_fd, version, copy_path, copy_status))
        return;
    /* If a valid copy exists, wait neither for the source's writer nor for another backend. */
    if (has_copy && is_recently_changed(version))
        return;
    if (!lock_status_file(status_fd, !has_copy) ||
        read_current_status(status_fd, version, copy_path, copy_status))
        return;

    copy_status->source = version;
    if (copy_and_verify_source(source_path, copy_path, copy_status) &&
        pwrite(status_fd, copy_status, sizeof *copy_status, 0) != sizeof *copy_status)
        strlcpy(copy_status->error_message,
                "could not write status file: no space left in the data directory",
                sizeof copy_status->error_message);
}

/* Updates the modification time at most daily, so that remove_unused_copies keeps the copy. */
static void
touch_status_file(int status_fd)
{
    struct stat file_stat;

    if (fstat(status_fd, &file_stat) == 0 &&
        time(NULL) - file_stat.st_mtime > UNUSED_COPY_TTL_SECONDS / 7)
        futimens(status_fd, NULL);
}

void
store_refresh_copy(const char *source_path, PrivateCopy *copy)
{
    uint64 path_hash =
        hash_bytes_extended((const unsigned char *) source_path, (int) strlen(source_path), 0);
    char status_path[MAXPGPATH];
    CopyStatus copy_status;

    snprintf(copy->path, sizeof copy->path, "%s/%s%016llx", STORE_DIRECTORY, STORE_PREFIX,
             (unsigned long long) path_hash);
    snprintf(status_path, sizeof status_path, "%s.status", copy->path);

    int status_fd = OpenTransientFile(status_path, O_RDWR | O_CREAT);

    if (status_fd < 0)
        ereport(ERROR, errcode_for_file_access(),
                errmsg("could not open file \"%s\": %m", status_path));
    touch_status_file(status_fd);
    refresh_copy_if_stale(status_fd, source_path, copy->path, &copy_status);
    CloseTransientFile(status_fd);
    copy->version = get_file_version(copy->path);
    strlcpy(copy->error_message, copy_status.error_message, sizeof copy->error_message);
}
