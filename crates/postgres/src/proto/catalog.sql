-- Each row is a kind, a name and a body. `Catalog::new` says what the kinds mean.
WITH RECURSIVE own AS (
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
), readable AS (
    -- One that is declared IMMUTABLE can still call one that is not.
    SELECT * FROM added WHERE prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
), stateful AS (
    -- The functions that may use or change the session's state.
    SELECT oid, proname FROM pg_proc
    WHERE oid IN (SELECT oid FROM readable) OR oid >= 16384 AND provolatile <> 'i'
        OR proname ~ '^(query|cursor|table|schema|database)_to_xml(_and_xmlschema)?$' OR proname = 'ts_stat'
        OR proname ~ '^(nextval|setval|currval|lastval|set_config|setseed|pg_prepared_statement|pg_(try_)?advisory_(un)?lock.*)$'
), domains(oid, base) AS (
    SELECT oid, oid FROM pg_type WHERE typtype = 'd' AND oid >= 16384
    UNION SELECT t.oid, base FROM pg_type t JOIN domains ON domains.oid = typbasetype
), typed(relation, domain) AS (
    SELECT DISTINCT attrelid, base FROM pg_attribute JOIN domains ON domains.oid = atttypid
), expressions(kind, relation, tree) AS (
    SELECT 'D', adrelid, adbin FROM pg_attrdef
    UNION ALL SELECT 'D', relation, typdefaultbin FROM typed JOIN pg_type ON oid = domain
    UNION ALL SELECT 'W', relation, conbin FROM typed JOIN pg_constraint ON contypid = domain
    UNION ALL SELECT 'W', conrelid, conbin FROM pg_constraint WHERE contype = 'c'
    UNION ALL SELECT 'W', tgrelid, tgqual FROM pg_trigger
    UNION ALL SELECT 'M', polrelid, tree FROM pg_policy, LATERAL (VALUES (polqual), (polwithcheck)) v(tree)
    UNION ALL SELECT CASE ev_type WHEN '1' THEN 'M' ELSE 'W' END, ev_class, tree
        FROM pg_rewrite, LATERAL (VALUES (ev_qual), (ev_action)) v(tree) WHERE ev_class >= 16384
), onward(relation, other, is_rule) AS (
    -- A write to the first may be one to the second.
    SELECT inhparent, inhrelid, false FROM pg_inherits
    UNION SELECT confrelid, conrelid, false FROM pg_constraint
        WHERE contype = 'f' AND (confupdtype NOT IN ('a', 'r') OR confdeltype NOT IN ('a', 'r'))
    UNION SELECT ev_class, refobjid, true FROM pg_rewrite r
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
        WHERE ev_class >= 16384 AND refobjid <> ev_class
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
UNION ALL SELECT 'C', proname::text, CASE WHEN prosrc = '' THEN pg_get_functiondef(oid) ELSE prosrc END
    FROM readable
UNION ALL SELECT 'C', oprname::text, quote_ident(proname) || '()' FROM pg_operator
    JOIN readable ON readable.oid = oprcode
UNION ALL SELECT 'M', CASE WHEN castcontext = 'i' THEN 'select' ELSE t.typname::text END, quote_ident(proname) || '()'
    FROM pg_cast JOIN readable ON readable.oid = castfunc JOIN pg_type t ON t.oid = casttarget
UNION ALL SELECT 'W', relname::text, quote_ident(proname) || '()' FROM pg_trigger
    JOIN own ON own.oid = tgrelid JOIN added ON added.oid = tgfoid
UNION ALL SELECT 'C', proname::text, 'SET LOCAL ' || split_part(setting, '=', 1)
    FROM added, unnest(proconfig) setting WHERE split_part(setting, '=', 1) LIKE '%.%'
UNION ALL SELECT 'C', proname::text, pg_get_expr(proargdefaults, 0) FROM added
    WHERE EXISTS (SELECT FROM regexp_matches(proargdefaults::text, ':funcid (\d+)', 'g') id
        JOIN stateful ON stateful.oid = id[1]::oid)
-- Only a default is printed, since printing a column's name would wait for a lock on its table.
UNION ALL SELECT DISTINCT kind, relname::text,
        CASE WHEN kind = 'D' AND strpos(tree::text, '{VAR ') = 0 THEN pg_get_expr(tree, 0)
        ELSE quote_ident(proname) || '()' END
    FROM expressions JOIN own ON own.oid = relation,
        regexp_matches(tree::text, ':(?:op)?funcid (\d+)', 'g') id JOIN stateful ON stateful.oid = id[1]::oid
    WHERE relkind <> 'm'
UNION ALL SELECT 'D', own.relname::text, 'nextval(' || quote_literal(quote_ident(s.relname)) || ')'
    FROM pg_depend JOIN own ON refclassid = 'pg_class'::regclass AND own.oid = refobjid
    JOIN pg_class s ON classid = 'pg_class'::regclass AND s.oid = objid
    WHERE deptype = 'i' AND s.relkind = 'S'
UNION ALL SELECT DISTINCT kind, own.relname::text, verb || quote_ident(c.relname)
    FROM onward JOIN own ON own.oid = relation JOIN pg_class c ON c.oid = other,
        LATERAL (VALUES ('W', CASE WHEN is_rule AND own.relkind <> 'v' THEN 'INTO ' ELSE 'UPDATE ' END),
            ('D', 'INTO '), ('M', '')) v(kind, verb)
    WHERE kind = 'W' OR is_rule AND own.relkind = 'v'
UNION ALL SELECT DISTINCT 'M', own.relname::text, quote_ident(proname) || '()'
    FROM pg_rewrite r JOIN own ON own.oid = ev_class AND own.relkind = 'v'
    JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
    JOIN added ON d.refclassid = 'pg_proc'::regclass AND added.oid = d.refobjid
