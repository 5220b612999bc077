-- Each row is a kind, a name and a body. `Catalog::new` says what the kinds mean.
WITH own AS (
    SELECT * FROM pg_class
    WHERE relpersistence <> 't' AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S')
        AND relnamespace <> 'information_schema'::regnamespace
), entangled(oid) AS (
    SELECT tgrelid FROM pg_trigger WHERE NOT tgisinternal
    UNION SELECT ev_class FROM pg_rewrite
    UNION SELECT inhrelid FROM pg_inherits
    UNION SELECT inhparent FROM pg_inherits
    UNION SELECT confrelid FROM pg_constraint
        WHERE contype = 'f' AND (confupdtype NOT IN ('a', 'r') OR confdeltype NOT IN ('a', 'r'))
    UNION SELECT coalesce(a.adrelid, c.conrelid) FROM pg_depend d
        JOIN pg_proc p ON d.refclassid = 'pg_proc'::regclass AND p.oid = d.refobjid
        LEFT JOIN pg_attrdef a ON d.classid = 'pg_attrdef'::regclass AND a.oid = d.objid
        LEFT JOIN pg_constraint c ON d.classid = 'pg_constraint'::regclass AND c.oid = d.objid
        WHERE p.provolatile = 'v' AND coalesce(a.adrelid, c.conrelid) IS NOT NULL
), added AS (
    SELECT * FROM pg_proc WHERE oid >= 16384
)
SELECT 'k', word, '' FROM pg_get_keywords()
UNION SELECT CASE
        WHEN relkind NOT IN ('r', 'p') OR relrowsecurity OR own.oid < 16384 THEN 'u'
        WHEN relhassubclass
            AND EXISTS (SELECT FROM pg_inherits JOIN pg_foreign_table ON ftrelid = inhrelid) THEN 'u'
        WHEN entangled.oid IS NOT NULL THEN 'e'
        ELSE 'r' END, relname::text, ''
    FROM own LEFT JOIN entangled USING (oid)
UNION SELECT CASE
        WHEN provolatile = 'i' AND (prokind <> 'a' OR oid < 16384) THEN 'i'
        WHEN provolatile = 'v' AND oid >= 16384 THEN 'v'
        ELSE 's' END, proname::text, ''
    FROM pg_proc
UNION SELECT 't', typname::text, '' FROM pg_type
    WHERE typcategory IN ('D', 'R') OR typtype = 'd' AND oid >= 16384 OR typtype = 'c' AND oid >= 16384
        OR typelem IN (SELECT oid FROM pg_type WHERE typcategory = 'D')
UNION SELECT 'x', typname::text, '' FROM pg_type WHERE typname LIKE 'reg%' AND oid < 16384
UNION SELECT 'x', proname::text, '' FROM added JOIN pg_type t ON t.oid = proargtypes[0]
    WHERE provolatile <> 'i' AND pronargs - pronargdefaults <= 1 AND t.typtype IN ('c', 'p')
UNION SELECT 'x', oprname::text, '' FROM pg_operator JOIN added ON added.oid = oprcode
    WHERE provolatile <> 'i'
UNION SELECT 'x', CASE WHEN castcontext = 'i' THEN 'select' ELSE t.typname::text END, '' FROM pg_cast
    JOIN added ON added.oid = castfunc JOIN pg_type t ON t.oid = casttarget WHERE provolatile <> 'i'
UNION SELECT 'x', 'information_schema', ''
UNION ALL SELECT 'C', proname::text, CASE WHEN prosrc = '' THEN pg_get_functiondef(added.oid) ELSE prosrc END
    FROM added JOIN pg_language l ON l.oid = prolang
    WHERE lanname NOT IN ('c', 'internal') AND provolatile <> 'i'
UNION ALL SELECT 'W', relname::text, quote_ident(proname) || '()' FROM pg_trigger
    JOIN own ON own.oid = tgrelid JOIN added ON added.oid = tgfoid
UNION ALL SELECT DISTINCT 'M', own.relname::text, coalesce(quote_ident(proname) || '()', quote_ident(c.relname))
    FROM pg_rewrite r JOIN own ON own.oid = ev_class AND own.oid >= 16384 AND own.relkind = 'v'
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
    LEFT JOIN added ON d.refclassid = 'pg_proc'::regclass AND added.oid = d.refobjid
    LEFT JOIN pg_class c ON d.refclassid = 'pg_class'::regclass AND c.oid = d.refobjid AND c.relkind = 'v'
    WHERE coalesce(proname, c.relname) IS NOT NULL
