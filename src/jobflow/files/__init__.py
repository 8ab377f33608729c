"""The life of a file, from its arrival to its deletion. `store.FileStore` is the way in.

    inbox/a.pdf --ready--> inbox/.jobflow/<job>/<unique>/a.pdf --last step done--> inbox/done/a.pdf
                           (the spool)                         --out of retries--> inbox/failed/a.pdf

`model/fileset.py` has the states and the table of transitions. An engine can be killed between any two calls,
or be paused there and go on days later. So every step is safe to repeat, and harmless when it comes late.

The rules, each with what would go wrong without it, and the module that keeps it:

 1. Take, then record. A record that came first could name a file that a sender has replaced since. Files
    that a crash left without a record are adopted. (intake, recovery)
 2. Rename, and never fall back to a copy unawares: half a copy would show under a real name. Between
    filesystems, copy to a private name and sync it first. (transfer)
 3. Compare a file with the fingerprint that passed readiness, before each step and before its commit. A
    writer may still have it open. (verify)
 4. Commit, then move. An error in filing repeats the move, and never the handler. (filing)
 5. Publish without replacing. Where a name is taken, use one that holds the item's id. (filing, archive)
 6. Never delete or fetch a file by its shared name, which may be another's by now. Withdraw it to a private
    name, and check it there. (withdrawal)
 7. A record outlives the work on its files, and an engine that was overtaken records nothing: its files may
    have been adopted and filed long ago. (`Store.prune`, intake)
 8. Where a move is a copy and a delete, both are conditional on the version, and the version is the item's
    key. A second copy of it is dropped. (spool, intake)
 9. A folder in the spool names its store. Another store's may be in use, and is adopted only when that store
    is gone or an operator asks. (recovery)
10. Paths are relative to a folder that a marker file identifies. A known folder without its marker is a
    dropped mount, and not an empty folder. (sentinel, archive)
11. Decide in the store, then touch the file. A deletion is final only once it is committed, and until then a
    retry wins. (withdrawal, withdrawn)
12. Two filings of one file are different filings, and no stat tells them apart. The store says whose a name
    is, and a digest says whether the content is still ours. (claims, archive)
13. Every private name has a finder, which puts back or clears what a kill left there. (archive, recovery)
14. Sync content and folders before the store relies on them, or a power cut leaves records without files.
    (intake, filing, withdrawal, withdrawn, upgrade)
15. Delete a source only when its copy is whole and committed, and it is the version that was copied.
    (transfer)
16. Adopt as an input only what was taken as one. The folder's name or its manifest says which. (recovery)
17. Compare places by what they are. Through a link, `done` could be taken for more inbox. (`Place`, view)

Each rare branch logs one message at the level `info`. The fault simulator counts those.
"""
