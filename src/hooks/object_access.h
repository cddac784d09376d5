/*
 * The object access hook. It rejects changes to the built-in foreign table, server and wrapper,
 * and the drop of unpublished messages. It terminates our processes before DROP DATABASE, and
 * updates the outbox after ALTER SERVER ... RENAME.
 */
#pragma once

void install_object_access_hook(void);
