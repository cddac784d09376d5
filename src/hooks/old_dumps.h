/*
 * Translates the GRANT statements in dumps of 0.1.0 and 0.2.0, which name functions by the
 * signatures that they had then. sql/install/6-old-dumps.sql lists those signatures.
 */
#pragma once

/* Installs the ProcessUtility hook. */
void install_process_utility_hook(void);
